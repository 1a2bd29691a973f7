-- One row, which changes with every revocation and change of keys. Relays poll it.
CREATE TABLE trust (
    stamp TEXT NOT NULL
);
INSERT INTO trust (stamp) VALUES ('');

CREATE TABLE signing_keys (
    id         TEXT PRIMARY KEY,
    secret     TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- Set once a newer key signs in its place.
    rotated_at BIGINT
);

-- What is known about a token. The token itself is stored nowhere.
CREATE TABLE tokens (
    id         TEXT PRIMARY KEY,
    key_id     TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    revoked_at BIGINT,
    record     TEXT NOT NULL
);
CREATE INDEX tokens_by_expiry ON tokens (expires_at);
CREATE INDEX revoked_tokens ON tokens (id) WHERE revoked_at IS NOT NULL;

-- The ACME account and its certificates, which all replicas serve.
CREATE TABLE certificates (
    name TEXT PRIMARY KEY,
    pem  TEXT NOT NULL
);
