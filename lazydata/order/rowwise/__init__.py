"""The stages that choose and change items one by one."""
