"""The ``alf-lite`` command."""
