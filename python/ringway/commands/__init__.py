"""The commands of `ringway`, beside `rpc`."""
