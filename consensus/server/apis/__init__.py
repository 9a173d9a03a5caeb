"""The wire formats that the proxy screens, one module for each API."""
