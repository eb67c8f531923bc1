"""What a stream really gives: decoded instances, the realised mix, the size of an epoch, and known traps."""
