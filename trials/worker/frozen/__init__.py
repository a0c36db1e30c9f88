"""Holds each job to the code, the files and the Hub models that its sweep began with."""
