"""What every recording runs on: its session, options, guard, events, patches, threads and ending."""
