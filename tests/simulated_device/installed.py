"""Importing this adds the device to a process, as `device_report --import` needs it."""

from . import install

install()
