"""What every job shares: lazy tensors, plans, the copy engine, staging, receipts and errors."""

VERSION = "0.1.0"
