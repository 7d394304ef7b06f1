"""The options of each command. These modules import nothing slow, so that help and usage errors are immediate."""
