"""Reading rows one at a time, from files as people really save them."""
