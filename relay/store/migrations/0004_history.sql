CREATE INDEX events_by_time ON events (at);
-- The first letters tell the families apart, such as "host" and "lease".
CREATE INDEX events_by_kind ON events (substr(kind, 1, 4), id);
CREATE INDEX events_by_tenant ON events (tenant, id);
CREATE INDEX events_by_host ON events (host, id);
CREATE INDEX events_by_lease ON events (lease, id);

-- Grants and ends, added up by tenant and by minute, hour and day.
CREATE TABLE usage (
    step_ms         BIGINT NOT NULL,
    start_at        BIGINT NOT NULL,
    tenant          TEXT NOT NULL,
    leases          BIGINT NOT NULL,
    unserved        BIGINT NOT NULL,
    held_ms         BIGINT NOT NULL,
    waited_ms       BIGINT NOT NULL,
    longest_wait_ms BIGINT NOT NULL,
    PRIMARY KEY (step_ms, start_at, tenant)
);

-- One row: the last grant or end that the usage table includes.
CREATE TABLE usage_progress (event_id BIGINT NOT NULL);
INSERT INTO usage_progress (event_id) VALUES (0);

-- The distinct words of each block of events, which let a search skip most blocks.
CREATE TABLE digests (
    first_id  BIGINT PRIMARY KEY,
    -- A digest is deleted with its oldest event, so that no word outlasts the retention.
    oldest_at BIGINT NOT NULL,
    words     TEXT NOT NULL
);
CREATE INDEX digests_by_time ON digests (oldest_at);
