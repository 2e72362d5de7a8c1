"""Each scheme's encoder and decoder. The schemes are listed in `tables/schemes.py`."""
