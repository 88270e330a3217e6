"""Traces processes, and reads, filters, counts and writes out their events.

session.py            is a live trace. control/ attaches to its processes, and buffers/ is the memory that they share.
recording/            is the format of `record`, and replays it. recording_writer.py saves a live trace in it.
events/               reads the events of either source, in order of time. live_reader.py feeds it from the rings.
filter/               applies --where.
output/, statistics/  write the events, or count and time them.
query.py              holds what the user has asked for, and trace.py is the public class of a trace.

These words are used throughout:

the tool   is the markpatch process, as opposed to the processes that it traces.
recorder   is the C code that records hits in a traced process (c_src/recorder). It is part of the tracing agent,
           which is injected with ptrace, and of the runtime (libmarkpatch), which serves where ptrace is forbidden.
ring       is one thread's ring buffer. A hit puts a record in it, and the tool makes an event of that.
catalog    is the shared table of event types. A record names its type by an entry number.
round      is one look at all the rings. Its horizon is the time up to which no event is still to come.
drain      is the tool's C library for loops over events (c_src/drain).
span       is a pair of events that is timed: a function's entry and return, or markers such as X_start and X_done.
notice     is a message for the user that does not end the trace.
"""
