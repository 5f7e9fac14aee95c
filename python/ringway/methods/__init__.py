"""Typed RPC methods, one module an area. ringway.Client has them all."""
