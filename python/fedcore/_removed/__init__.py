"""What TFF once had and fedcore has not. There are no aliases: an error says what to write."""
