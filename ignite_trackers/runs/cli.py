"""The scripts of earlier editable installs import the command from here."""

from ignite_trackers.cli import main as main
