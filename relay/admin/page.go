package admin

import (
	"encoding/base64"
	"encoding/binary"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/device-relay/device-relay/protocol"
)

// pageOf sorts items by a unique key and returns the page asked for. The cursor
// is a key, so items that come and go between pages displace no others.
func pageOf[T any](l listing, items iter.Seq[T], key func(T) string) (page protocol.Page[T]) {
	type keyed struct {
		key  string
		item *T
	}
	// A pool may fill many pages, so only those items are kept that could still be on this one.
	var kept []keyed
	var last string // the page's last key so far, once it is known that another page follows
	trim := func() {
		slices.SortFunc(kept, func(a, b keyed) int { return strings.Compare(a.key, b.key) })
		if len(kept) > l.limit {
			kept, last = kept[:l.limit], kept[l.limit-1].key
		}
	}
	for item := range items {
		page.Total++
		if k := key(item); k > l.after && (last == "" || k < last) {
			if kept = append(kept, keyed{k, new(item)}); len(kept) == 2*l.limit {
				trim()
			}
		}
	}
	trim()
	page.Items, page.Next = make([]T, len(kept)), cursorAt(last)
	for i, entry := range kept {
		page.Items[i] = *entry.item
	}
	return page
}

// describePage words the items of a page, which spares those on other pages the work.
func describePage[T, Info any](page protocol.Page[T], describe func(T) Info) protocol.Page[Info] {
	infos := make([]Info, len(page.Items))
	for i, item := range page.Items {
		infos[i] = describe(item)
	}
	return protocol.Page[Info]{Items: infos, Total: page.Total, Next: page.Next}
}

func cursorAt(key string) string { return base64.RawURLEncoding.EncodeToString([]byte(key)) }

// usualKey is room for most keys, which are then built on the stack.
const usualKey = 256

// sortKey joins parts into a key that puts mac2 before mac10.
func sortKey(parts ...string) string {
	const padding = "000000"
	key := make([]byte, 0, usualKey)
	for _, part := range parts {
		for part != "" {
			digits := 0
			for digits < len(part) && '0' <= part[digits] && part[digits] <= '9' {
				digits++
			}
			if digits == 0 {
				key, part = append(key, part[0]), part[1:]
				continue
			}
			key = append(key, padding[min(digits, len(padding)):]...)
			key, part = append(key, part[:digits]...), part[digits:]
		}
		key = append(key, 0)
	}
	// Padding alone would make mac1 and mac01 one key.
	for _, part := range parts {
		key = append(append(key, part...), 0)
	}
	return string(key)
}

// arrivalKey puts the oldest first.
func arrivalKey(at time.Time, id string) string {
	return string(append(binary.BigEndian.AppendUint64(make([]byte, 0, usualKey), uint64(at.UnixNano())), id...))
}
