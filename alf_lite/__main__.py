"""``python -m alf_lite`` is the ``alf-lite`` command."""

from alf_lite.cli.command import run

if __name__ == "__main__":
    run()
