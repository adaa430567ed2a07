"""Where untrusted code runs. A runtime starts the guest, and `Sandbox` talks to it over a pipe."""
