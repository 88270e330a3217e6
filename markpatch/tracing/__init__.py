"""Traces processes, and reads, filters, counts and writes out their events.

session.py            is a live trace. control/ attaches to its processes, and buffers/ is the memory that they share.
recording/            is the format of `record`, and replays it. recording_writer.py saves a live trace in it.
events/               reads the events of either source, in order of time. live_reader.py feeds it from the rings.
filter/               applies --where.
output/, statistics/  write the events, or count and time them.
query.py              holds what the user has asked for, and trace.py is the public class of a trace.
"""
