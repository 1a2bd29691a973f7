-- One row. Locking it serialises every writer of the pool, on any replica.
CREATE TABLE pool (
    revision      BIGINT NOT NULL,
    last_event_id BIGINT NOT NULL
);
INSERT INTO pool (revision, last_event_id) VALUES (0, 0);

-- Records are JSON. A row's revision is that of the commit that last wrote it,
-- so a replica catches up by reading the rows above its own.
CREATE TABLE hosts (
    id        TEXT PRIMARY KEY,
    revision  BIGINT NOT NULL,
    -- Set once the host has been removed.
    forget_at BIGINT,
    record    TEXT NOT NULL
);
CREATE INDEX hosts_by_revision ON hosts (revision);
CREATE INDEX hosts_by_forget_at ON hosts (forget_at) WHERE forget_at IS NOT NULL;

CREATE TABLE tenants (
    name     TEXT PRIMARY KEY,
    revision BIGINT NOT NULL,
    record   TEXT NOT NULL
);

CREATE TABLE leases (
    handle    TEXT PRIMARY KEY,
    revision  BIGINT NOT NULL,
    -- Set while the lease occupies a device that other leases could name too.
    device    TEXT,
    -- Set once the lease has ended.
    forget_at BIGINT,
    record    TEXT NOT NULL
);
CREATE INDEX leases_by_revision ON leases (revision);
CREATE INDEX leases_by_forget_at ON leases (forget_at) WHERE forget_at IS NOT NULL;
-- The last guard against a double grant.
CREATE UNIQUE INDEX one_lease_per_device ON leases (device) WHERE device IS NOT NULL;

CREATE TABLE replicas (
    id      TEXT PRIMARY KEY,
    url     TEXT NOT NULL,
    seen_at BIGINT NOT NULL
);

CREATE TABLE events (
    id        BIGINT PRIMARY KEY,
    at        BIGINT NOT NULL,
    kind      TEXT NOT NULL,
    actor     TEXT NOT NULL,
    tenant    TEXT NOT NULL,
    run       TEXT NOT NULL,
    host      TEXT NOT NULL,
    device    TEXT NOT NULL,
    lease     TEXT NOT NULL,
    reason    TEXT NOT NULL,
    detail    TEXT NOT NULL,
    waited_ms BIGINT NOT NULL,
    held_ms   BIGINT NOT NULL
);
