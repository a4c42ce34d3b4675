"""Damaged copies of every kind of file that lightkiln reads, and a capped process that tries them.

values.py changes numbers, JSON, arrays and bytes; files.py applies those within a file's structure;
samples.py writes the sound inputs; readers.py loads and uses one; sandbox.py judges that.
"""
