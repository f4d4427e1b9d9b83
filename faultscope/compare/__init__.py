"""How two files differ and why, and where one file came from. These are facts: report/ words them."""
