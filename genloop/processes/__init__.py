"""Runs functions in separate worker processes.

A worker can crash, hang or load any native library without affecting its parent.
"""
