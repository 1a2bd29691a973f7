package protocol

import (
	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// SetMember puts value at a path of names in a JSON object, and keeps the rest.
func SetMember(object []byte, value any, path ...string) ([]byte, error) {
	if len(path) == 0 {
		return json.Marshal(value)
	}
	members := map[string]jsontext.Value{}
	if len(object) > 0 && string(object) != "null" {
		if err := json.Unmarshal(object, &members, jsontext.AllowInvalidUTF8(true)); err != nil {
			return nil, err
		}
	}
	var err error
	if members[path[0]], err = SetMember(members[path[0]], value, path[1:]...); err != nil {
		return nil, err
	}
	return json.Marshal(members, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
}
