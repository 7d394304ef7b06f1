"""The shipped recipes, installed as `tlreid_ext.configs`."""
