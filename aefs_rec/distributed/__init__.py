"""The process group, the sharded tables and the traffic between ranks."""
