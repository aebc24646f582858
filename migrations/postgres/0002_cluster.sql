-- The id of the scheduler that holds the epoch, unless it has given it up.
ALTER TABLE leader ADD COLUMN holder TEXT;

-- The schedulers of a cluster. Each writes its own row twice a second, with the database's time.
CREATE TABLE schedulers (id TEXT COLLATE "C" PRIMARY KEY, seen_at BIGINT NOT NULL, is_draining BIGINT NOT NULL, status TEXT NOT NULL);
