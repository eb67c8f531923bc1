"""The cases, peers and ways in of `every_interface.py`."""
