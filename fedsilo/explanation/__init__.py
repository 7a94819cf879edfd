"""What `fedsilo explain` writes: PNG files, and one page that shows them."""
