"""How bytes move between ranks, and the buffers and streams that they move on."""
