"""Runs calls on a real or an emulated GPU. It needs the `cuda` extra, so it is imported late."""
