package store

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/device-relay/device-relay/leasing"
)

// A digest holds the distinct words of a block of events, in a fraction of their
// bytes. A search skips the blocks whose digest lacks one of its words, and reads
// all others, so a missing digest only costs time.
const (
	// digestBlock is the ids that a stored digest covers, from a multiple of it.
	digestBlock = 1000
	// digestsAtOnce is few, so that a search that finds enough early reads little.
	digestsAtOnce = 50
)

// eventText is what a search looks at.
const eventText = `LOWER(kind || ' ' || actor || ' ' || tenant || ' ' || run || ' ' || host || ' ' || device || ' ' ||
	lease || ' ' || reason || ' ' || detail)`

// containing is the condition that text, which is in lower case, has each of the words.
func (f *filter) containing(text string, words []string) string {
	conditions := make([]string, len(words))
	for i, word := range words {
		conditions[i] = f.bind(text+` LIKE LOWER(?) ESCAPE '\'`, "%"+likeLiteral(word)+"%")
	}
	return strings.Join(conditions, " AND ")
}

// search goes from the newest events to the oldest. All from q.Before on are done with.
func (s *Store) search(ctx context.Context, q EventQuery) (events []leasing.Event, err error) {
	if q.Before <= 0 {
		q.Before = math.MaxInt64
	}
	unfinished := func() bool { return len(events) < q.Limit && q.After < q.Before-1 }
	readDownTo := func(id int64) error {
		if id >= q.Before || !unfinished() {
			return nil
		}
		part := q
		part.After, part.Limit = max(q.After, id-1), q.Limit-len(events)
		found, err := s.matchingEvents(ctx, part)
		events, q.Before = append(events, found...), id
		return err
	}
	for unfinished() {
		digests, err := s.digests(ctx, q)
		if err != nil {
			return nil, err
		}
		var end int64
		for _, d := range digests {
			if end = d.firstID; d.hasWords {
				continue
			}
			if err := readDownTo(d.firstID + digestBlock); err != nil {
				return nil, err
			}
			q.Before = d.firstID
		}
		if err := readDownTo(end); err != nil {
			return nil, err
		}
	}
	return events, nil
}

// digest is what a block's digest says of one search.
type digest struct {
	firstID  int64
	hasWords bool
}

// digests returns the newest few within the query's ids.
func (s *Store) digests(ctx context.Context, q EventQuery) ([]digest, error) {
	var f filter
	f.where("first_id > ?", q.After-digestBlock)
	f.where("first_id < ?", q.Before)
	// Without the inner query PostgreSQL searches every digest before it takes a few.
	query := fmt.Sprintf(`SELECT first_id, %s FROM (SELECT first_id, words FROM digests WHERE %s ORDER BY first_id DESC LIMIT %d) AS newest
		ORDER BY first_id DESC`,
		f.containing("words", q.Search), f.String(), digestsAtOnce)
	return queryAll(ctx, s.db, func(rows *sql.Rows) (d digest, err error) {
		err = rows.Scan(&d.firstID, &d.hasWords)
		return d, err
	}, query, f.args...)
}

// digestHistory digests the next block, once no more events can join it.
func (tx *Tx) digestHistory(time.Duration) (more bool, err error) {
	var next sql.NullInt64
	err = tx.tx.QueryRowContext(tx.ctx, `SELECT MIN(id) FROM events WHERE id >= (SELECT COALESCE(MAX(first_id) + $1, 0) FROM digests)`, digestBlock).Scan(&next)
	first := next.Int64 - next.Int64%digestBlock
	if err != nil || !next.Valid || first+digestBlock > tx.lastEventID {
		return false, err
	}
	words := map[string]bool{}
	times, err := queryAll(tx.ctx, tx.tx, func(rows *sql.Rows) (at int64, err error) {
		var text string
		err = rows.Scan(&at, &text)
		for word := range strings.SplitSeq(text, " ") {
			words[word] = true
		}
		return at, err
	}, `SELECT at, `+eventText+` FROM events WHERE id >= $1 AND id < $2`, first, first+digestBlock)
	if err != nil {
		return false, err
	}
	return true, tx.exec(`INSERT INTO digests (first_id, oldest_at, words) VALUES ($1, $2, $3)`,
		first, slices.Min(times), strings.Join(slices.Collect(maps.Keys(words)), " "))
}
