"""Installers for Python environments, pinned archives and system packages. Each is atomic and safe to interrupt."""
