package store

import (
	"fmt"
	"strings"

	"github.com/device-relay/device-relay/leasing"
)

// maxEventText bounds each text in an event, since callers and hosts choose some.
const maxEventText = 500

// AppendEvents adds to the history. An event without a time gets the transaction's.
func (tx *Tx) AppendEvents(events ...leasing.Event) error {
	err := execEach(tx, `INSERT INTO events
		(id, at, kind, actor, tenant, run, host, device, lease, reason, detail, waited_ms, held_ms)`, "",
		events, func(e leasing.Event) ([]any, error) {
			if e.At.IsZero() {
				e.At = tx.Now
			}
			tx.lastEventID++
			args := []any{tx.lastEventID, e.At.UnixMilli(), string(e.Kind)}
			for _, text := range []string{e.Actor, e.Tenant, e.Run, e.Host, e.Device, e.Lease, e.Reason, e.Detail} {
				args = append(args, storable(text))
			}
			return append(args, e.Waited.Milliseconds(), e.Held.Milliseconds()), nil
		})
	if err != nil {
		return fmt.Errorf("append events: %w", err)
	}
	return nil
}

// storable drops what PostgreSQL refuses in text, so that one odd name cannot
// fail a commit that other requests share.
func storable(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxEventText)], "\x00", ""), "\uFFFD")
}
