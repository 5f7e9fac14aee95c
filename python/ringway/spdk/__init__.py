"""Reads the volume stores of SPDK, and copies them into Ringway's."""
