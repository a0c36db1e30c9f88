"""Speeds up a trial on the CPU. Only rounding and the draw of dropout masks change."""
