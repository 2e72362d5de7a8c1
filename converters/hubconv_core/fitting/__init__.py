"""`--fit`: chooses each tensor's type, so that an output has a given size and loses as little as it can."""
