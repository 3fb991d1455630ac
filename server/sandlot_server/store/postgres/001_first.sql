CREATE TABLE sessions (
    position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL UNIQUE,
    creator text NOT NULL,  -- the run of the replica that made it: a draft is erased when that has ended
    sandbox text NOT NULL DEFAULT '',
    last_sequence bigint NOT NULL DEFAULT 0,
    snapshot_sequence bigint NOT NULL DEFAULT 0,
    state integer NOT NULL DEFAULT 0,
    update_ns bigint NOT NULL DEFAULT 0,
    usage bytea NOT NULL DEFAULT '',
    bytes bigint NOT NULL DEFAULT 0  -- counted, because a table's size on disk does not fall with deletions
) WITH (fillfactor = 70);
CREATE INDEX awake_sessions ON sessions (position) WHERE state <> 5;  -- Session.SUSPENDED
CREATE INDEX drafts ON sessions (creator) WHERE id LIKE '~%';

CREATE TABLE events (
    session bigint, sequence bigint, turn_id text NOT NULL, payload integer NOT NULL, data bytea NOT NULL,
    PRIMARY KEY (session, sequence)
);
CREATE TABLE resources (
    session bigint,
    kind integer,
    id text,
    turn_id text NOT NULL,
    first_sequence bigint NOT NULL,
    last_sequence bigint NOT NULL,
    open boolean NOT NULL,
    PRIMARY KEY (session, kind, id)
);
CREATE INDEX resources_in_order ON resources (session, kind, first_sequence);
CREATE INDEX open_resources ON resources (session, kind, first_sequence) WHERE open;
CREATE TABLE contents (session bigint, id text, data bytea NOT NULL, PRIMARY KEY (session, id));
CREATE TABLE notes (session bigint, name text, value bytea NOT NULL, PRIMARY KEY (session, name));
CREATE TABLE records (kind text, key text COLLATE "C", value bytea NOT NULL, PRIMARY KEY (kind, key));

-- Not compressed: appends stay fast, and a part can be read without the whole.
ALTER TABLE events ALTER data SET STORAGE EXTERNAL;
ALTER TABLE contents ALTER data SET STORAGE EXTERNAL;

-- A replica is a member while its row is here. Any member deletes the rows that have expired.
CREATE TABLE replicas (
    name text PRIMARY KEY,
    run text NOT NULL,  -- differs with each start
    key_digest bytea NOT NULL,
    address text NOT NULL,
    accepting boolean NOT NULL,
    expires timestamptz NOT NULL
);
-- A lease is free if its holder is no member.
CREATE TABLE leases (sandbox text PRIMARY KEY, holder text, home text NOT NULL);
CREATE INDEX leases_by_holder ON leases (holder);
CREATE INDEX borrowed_leases ON leases (holder) WHERE holder <> home;

-- Whatever takes a lock is a single statement, so that a replica that is paused holds none.

CREATE FUNCTION claim(me text, wanted text) RETURNS leases LANGUAGE plpgsql AS $$
DECLARE
    lease leases;
BEGIN
    SELECT l.* INTO lease FROM leases l JOIN replicas r ON r.name = l.holder
    WHERE l.sandbox = wanted AND l.holder <> me;
    IF FOUND THEN
        RETURN lease;
    END IF;
    INSERT INTO leases VALUES (wanted, NULL, '')
    ON CONFLICT (sandbox) DO UPDATE SET holder = leases.holder RETURNING * INTO lease;
    IF NOT EXISTS (SELECT FROM replicas WHERE name = lease.holder) THEN
        SELECT name INTO lease.holder FROM replicas WHERE accepting
        ORDER BY name = lease.home DESC, name = me DESC, random() LIMIT 1;
        lease.home := coalesce(nullif(lease.home, ''), lease.holder, '');
        UPDATE leases SET holder = lease.holder, home = lease.home WHERE sandbox = wanted;
    END IF;
    RETURN lease;
END $$;

CREATE TYPE new_event AS (sequence bigint, turn_id text, payload integer, data bytea);
CREATE TYPE new_resource AS (
    kind integer, id text, turn_id text, first_sequence bigint, last_sequence bigint, open boolean
);
CREATE TYPE new_value AS (name text, value bytea);
CREATE TYPE batch AS (
    session_id text,
    sandbox text,  -- this and the next four are NULL if unchanged
    update_ns bigint,
    state integer,
    snapshot_sequence bigint,
    usage bytea,
    events new_event[],
    resources new_resource[],
    contents new_value[],
    notes new_value[]
);

-- Returns why the batch is refused, or NULL. `again` says that an earlier attempt may have been committed.
CREATE FUNCTION append(me text, my_run text, again boolean, b batch) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    s sessions;
    first new_event := b.events[1];
    last new_event := b.events[cardinality(b.events)];
    holder text;
    content_bytes bigint := 0;
BEGIN
    IF NOT EXISTS (SELECT FROM replicas WHERE name = me AND run = my_run) THEN
        RETURN 'fenced';
    END IF;
    IF first.sequence = 1 THEN
        INSERT INTO sessions (id, creator) VALUES (b.session_id, my_run)
        ON CONFLICT DO NOTHING RETURNING * INTO s;
    END IF;
    IF s.id IS NULL THEN
        SELECT * INTO s FROM sessions WHERE id = b.session_id FOR NO KEY UPDATE;
        IF NOT FOUND THEN
            RETURN 'missing';
        ELSIF again AND EXISTS (
            SELECT FROM events WHERE session = s.position AND sequence = last.sequence AND data = last.data
        ) THEN
            RETURN NULL;
        ELSIF first.sequence = 1 THEN
            RETURN 'exists';
        END IF;
        -- The lock keeps the lease from being taken until this is committed.
        SELECT l.holder INTO holder FROM leases l WHERE l.sandbox = s.sandbox FOR SHARE;
        IF FOUND AND holder IS DISTINCT FROM me AND s.id NOT LIKE '~%' THEN
            RETURN 'fenced';
        ELSIF first.sequence <> s.last_sequence + 1 THEN
            RETURN 'out of sequence';
        END IF;
    END IF;

    INSERT INTO events SELECT s.position, e.* FROM unnest(b.events) e;
    IF b.resources <> '{}' THEN
        INSERT INTO resources SELECT s.position, r.* FROM unnest(b.resources) r
        ON CONFLICT (session, kind, id) DO UPDATE SET last_sequence = excluded.last_sequence, open = excluded.open;
    END IF;
    IF b.notes <> '{}' THEN
        INSERT INTO notes SELECT s.position, n.* FROM unnest(b.notes) n
        ON CONFLICT (session, name) DO UPDATE SET value = excluded.value;
    END IF;
    IF b.contents <> '{}' THEN
        WITH added AS (
            INSERT INTO contents SELECT s.position, c.* FROM unnest(b.contents) c
            ON CONFLICT DO NOTHING RETURNING octet_length(data) AS size
        )
        SELECT coalesce(sum(size), 0) INTO content_bytes FROM added;
    END IF;
    UPDATE sessions SET
        last_sequence = coalesce(last.sequence, last_sequence),
        sandbox = coalesce(b.sandbox, sandbox),
        update_ns = coalesce(b.update_ns, update_ns),
        state = coalesce(b.state, state),
        snapshot_sequence = coalesce(b.snapshot_sequence, snapshot_sequence),
        usage = coalesce(b.usage, usage),
        bytes = bytes + content_bytes + (SELECT coalesce(sum(octet_length(e.data)), 0) FROM unnest(b.events) e)
    WHERE position = s.position;
    IF last.sequence IS NOT NULL THEN  -- who wrote, the log's new end, and the session
        PERFORM pg_notify('sandlot', concat_ws(' ', my_run, last.sequence, s.id));
    END IF;
    RETURN NULL;
END $$;

-- Foreign keys would do this too, at a price for every event.
CREATE FUNCTION erase_session() RETURNS trigger LANGUAGE plpgsql SET search_path = sandlot AS $$
BEGIN
    DELETE FROM events WHERE session = OLD.position;
    DELETE FROM resources WHERE session = OLD.position;
    DELETE FROM contents WHERE session = OLD.position;
    DELETE FROM notes WHERE session = OLD.position;
    PERFORM pg_notify('sandlot', '- inf ' || OLD.id);
    RETURN NULL;
END $$;
CREATE TRIGGER erase AFTER DELETE ON sessions FOR EACH ROW EXECUTE FUNCTION erase_session();
