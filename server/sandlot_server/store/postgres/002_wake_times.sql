CREATE INDEX wake_times ON notes (value, session) WHERE name = 'wake' AND length(value) > 0;
