"""Carrying out a plan: copying, checksums, receipts and publishing."""
