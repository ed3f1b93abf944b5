"""Turn the files of an SSAS project into a DMX script."""
