"""The public functions. Each opens its inputs, and hands the work to the layers below."""
