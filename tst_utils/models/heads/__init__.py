"""The small networks that stage 2 trains on frozen features."""
