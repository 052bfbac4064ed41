"""Instructions as data: the record, its operand kinds, and one table per vendor."""
