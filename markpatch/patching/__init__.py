"""Changing programs. All of it emits steps by address, which a target carries out."""
