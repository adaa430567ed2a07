"""The sandbox runtimes on this machine: containers of several kinds, and a plain process."""
