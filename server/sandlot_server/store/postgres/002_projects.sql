CREATE INDEX wake_times ON notes (value, session) WHERE name = 'wake' AND length(value) > 0;

-- A draft has none.
ALTER TABLE sessions ADD project text GENERATED ALWAYS AS (
    CASE strpos(id, '~') WHEN 0 THEN 'default' ELSE split_part(id, '~', 1) END
) STORED;
CREATE INDEX sessions_by_project ON sessions (project, position);

CREATE TABLE inbox (
    project text, time_ns bigint, session bigint, sequence bigint, PRIMARY KEY (project, time_ns, session, sequence)
);
CREATE INDEX inbox_by_session ON inbox (session, sequence);

-- A row for each commit that has turns or requests in it, and one for each deletion.
CREATE TABLE feed (
    position bigint PRIMARY KEY,
    project text NOT NULL,
    session bigint,
    first_sequence bigint,
    last_sequence bigint,
    deleted_id text NOT NULL DEFAULT ''
);
CREATE INDEX feed_by_project ON feed (project, position);
CREATE INDEX feed_by_session ON feed (session);

CREATE TABLE spend (
    project text, series bytea, time_ns bigint, payer text, agent text, model text, labels text,
    input_tokens float8, cached_input_tokens float8, output_tokens float8, unpriced_tokens float8,
    tool_calls float8, working_ns float8, cost_usd float8
);
CREATE INDEX spend_by_time ON spend (time_ns);
CREATE TABLE daily_spend (
    project text, series bytea, day bigint, payer text, agent text, model text, labels text,
    input_tokens float8, cached_input_tokens float8, output_tokens float8, unpriced_tokens float8,
    tool_calls float8, working_ns float8, cost_usd float8,
    PRIMARY KEY (project, day, series)
);

-- A position in the feed is its transaction's id, and a number within that. Transactions commit in any order,
-- so only those before the oldest that still runs may be read. After a dump is restored elsewhere, ids start
-- again, and `shift` keeps positions rising.
CREATE TABLE feed_clock (shift bigint NOT NULL);
INSERT INTO feed_clock VALUES (0);
CREATE FUNCTION feed_position(transaction xid8) RETURNS bigint LANGUAGE sql STABLE SET search_path = sandlot
AS $$ SELECT (transaction::text::bigint << 16) + shift FROM feed_clock $$;
CREATE FUNCTION next_feed_position() RETURNS bigint LANGUAGE sql SET search_path = sandlot AS $$
    SELECT coalesce((SELECT max(position) + 1 FROM feed WHERE position BETWEEN own AND own + 65535), own)
    FROM feed_position(pg_current_xact_id()) own
$$;

CREATE FUNCTION add_to_day() RETURNS trigger LANGUAGE plpgsql SET search_path = sandlot AS $$
BEGIN
    INSERT INTO daily_spend VALUES (
        NEW.project, NEW.series, NEW.time_ns / 86400000000000, NEW.payer, NEW.agent, NEW.model, NEW.labels,
        NEW.input_tokens, NEW.cached_input_tokens, NEW.output_tokens, NEW.unpriced_tokens,
        NEW.tool_calls, NEW.working_ns, NEW.cost_usd
    ) ON CONFLICT (project, day, series) DO UPDATE SET
        input_tokens = daily_spend.input_tokens + excluded.input_tokens,
        cached_input_tokens = daily_spend.cached_input_tokens + excluded.cached_input_tokens,
        output_tokens = daily_spend.output_tokens + excluded.output_tokens,
        unpriced_tokens = daily_spend.unpriced_tokens + excluded.unpriced_tokens,
        tool_calls = daily_spend.tool_calls + excluded.tool_calls,
        working_ns = daily_spend.working_ns + excluded.working_ns,
        cost_usd = daily_spend.cost_usd + excluded.cost_usd;
    RETURN NULL;
END $$;
CREATE TRIGGER add_to_day AFTER INSERT ON spend FOR EACH ROW EXECUTE FUNCTION add_to_day();

CREATE FUNCTION leave_inbox() RETURNS trigger LANGUAGE plpgsql SET search_path = sandlot AS $$
BEGIN
    DELETE FROM inbox WHERE session = NEW.session AND sequence = NEW.first_sequence;
    RETURN NULL;
END $$;
CREATE TRIGGER leave_inbox AFTER INSERT OR UPDATE ON resources
FOR EACH ROW WHEN (NEW.kind >= 3 AND NOT NEW.open) EXECUTE FUNCTION leave_inbox();

CREATE FUNCTION leave_feed() RETURNS trigger LANGUAGE plpgsql SET search_path = sandlot AS $$
BEGIN
    DELETE FROM inbox WHERE session = OLD.position;
    DELETE FROM feed WHERE session = OLD.position;
    IF OLD.project <> '' THEN
        INSERT INTO feed (position, project, deleted_id) VALUES (next_feed_position(), OLD.project, OLD.id);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER leave_feed AFTER DELETE ON sessions FOR EACH ROW EXECUTE FUNCTION leave_feed();

CREATE TYPE new_request AS (time_ns bigint, sequence bigint);
CREATE TYPE project_batch AS (log batch, project text, feeds boolean, waiting new_request[], spend spend[]);

-- `append`, and what the batch means for its project.
CREATE FUNCTION append_all(me text, my_run text, again boolean, p project_batch) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    first new_event := (p.log).events[1];
    s sessions;
    refusal text;
BEGIN
    IF NOT p.feeds AND p.spend = '{}' THEN
        RETURN append(me, my_run, again, p.log);
    END IF;
    SELECT * INTO s FROM sessions WHERE id = (p.log).session_id FOR NO KEY UPDATE;
    refusal := append(me, my_run, again, p.log);
    IF refusal IS NOT NULL OR s.last_sequence >= first.sequence THEN  -- the latter if it was committed before
        RETURN refusal;
    END IF;
    SELECT * INTO s FROM sessions WHERE id = (p.log).session_id;
    INSERT INTO spend SELECT * FROM unnest(p.spend);
    INSERT INTO inbox SELECT p.project, w.time_ns, s.position, w.sequence FROM unnest(p.waiting) w
    WHERE EXISTS (
        SELECT FROM resources r WHERE r.session = s.position AND r.open AND r.first_sequence = w.sequence
    );
    IF p.feeds THEN
        INSERT INTO feed VALUES (next_feed_position(), p.project, s.position, first.sequence, s.last_sequence);
    END IF;
    RETURN NULL;
END $$;

-- How many of a project's agents each replica may run. A row counts while its run is a member.
CREATE TABLE agent_shares (project text, run text, agents integer, lacking integer, PRIMARY KEY (project, run));
CREATE FUNCTION reserve_agents(my_run text, its_project text, running integer, wanted integer, most integer)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    share integer;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('sandlot agents'), hashtext(its_project));
    DELETE FROM agent_shares
    WHERE project = its_project AND (run = my_run OR run NOT IN (SELECT run FROM replicas));
    SELECT greatest(running, least(wanted, most - coalesce(sum(agents), 0))) INTO share
    FROM agent_shares WHERE project = its_project;
    INSERT INTO agent_shares VALUES (its_project, my_run, share, wanted - share);
    RETURN share;
END $$;
