package leasing

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/Masterminds/semver/v3"
)

// Selector says which devices will do. Empty fields match any. It is comparable,
// so that equal requests can queue together.
type Selector struct {
	// Platform is "ios" or "android"; "apple" means the former.
	Platform string `json:"platform,omitzero"`
	Target   string `json:"target,omitzero"`
	// Name is a device's name or model. Case, and underscores for spaces, don't count.
	Name string `json:"name,omitzero"`
	// ID is a serial or UDID, and means any free device that has it.
	ID string `json:"id,omitzero"`
	// OS is a version such as "18" or "18.2", or a range such as ">=17 <19".
	// On Android it is held against the API level.
	OS       string `json:"os,omitzero"`
	ImageTag string `json:"imageTag,omitzero"`
	Physical bool   `json:"physical,omitzero"`
	// HostLabels is "key=value" pairs, joined by commas. See [JoinLabels].
	HostLabels string `json:"hostLabels,omitzero"`
	// PreferID is tried first, and rules nothing out.
	PreferID string `json:"preferId,omitzero"`
}

// maxSelectorField is far above the longest UDID, device name or list of labels.
const maxSelectorField = 512

// JoinLabels writes labels in the form of Selector.HostLabels.
func JoinLabels(labels map[string]string) string {
	pairs := make([]string, 0, len(labels))
	for key, value := range labels {
		pairs = append(pairs, key+"="+value)
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ",")
}

// String describes the selector to a person.
func (s Selector) String() string {
	var parts []string
	for _, part := range [][2]string{
		{"platform", s.Platform}, {"target", s.Target}, {"name", s.Name}, {"id", s.ID},
		{"os", s.OS}, {"image tag", s.ImageTag}, {"host labels", s.HostLabels},
	} {
		if part[1] != "" {
			parts = append(parts, part[0]+" "+part[1])
		}
	}
	noun := "a device"
	if s.Physical {
		noun = "a physical device"
	}
	if len(parts) == 0 {
		return noun
	}
	return noun + " with " + strings.Join(parts, ", ")
}

// overlaid is s with every field that newer sets. Naming a device anew drops all
// that was said of the old one, but not of its host.
func (s Selector) overlaid(newer Selector) Selector {
	if newer.ID != "" || newer.Name != "" || (newer.Platform != "" && newer.platform() != s.platform()) {
		s = Selector{HostLabels: s.HostLabels}
	}
	return Selector{
		Platform: cmp.Or(newer.Platform, s.Platform), Target: cmp.Or(newer.Target, s.Target),
		Name: cmp.Or(newer.Name, s.Name), ID: cmp.Or(newer.ID, s.ID), OS: cmp.Or(newer.OS, s.OS),
		ImageTag: cmp.Or(newer.ImageTag, s.ImageTag), Physical: newer.Physical || s.Physical,
		HostLabels: cmp.Or(newer.HostLabels, s.HostLabels),
	}
}

func (s Selector) platform() string {
	if s.Platform == "apple" {
		return PlatformIOS
	}
	return s.Platform
}

// Matcher is a [Selector] made ready to be held against many devices.
type Matcher struct {
	selector Selector
	versions *semver.Constraints
	// verdicts remembers versions, since a pool has many devices and few of those.
	verdicts map[osVersion]bool
	labels   map[string]string
}

type osVersion struct {
	release  string
	apiLevel int
}

// Matcher checks the selector and prepares it. The result is for one goroutine.
func (s Selector) Matcher() (*Matcher, error) {
	if max(len(s.Platform), len(s.Target), len(s.Name), len(s.ID), len(s.OS), len(s.ImageTag),
		len(s.HostLabels), len(s.PreferID)) > maxSelectorField {
		return nil, &SelectorError{Problem: "a device selector is longer than " + strconv.Itoa(maxSelectorField) + " bytes"}
	}
	s.Platform = s.platform()
	m := &Matcher{selector: s}
	if s.OS != "" {
		versions, err := semver.NewConstraint(s.OS)
		if err != nil {
			return nil, &SelectorError{Problem: "the OS " + strconv.Quote(s.OS) + ` is neither a version such as "18.2" nor a range such as ">=17 <19"`}
		}
		m.versions, m.verdicts = versions, map[osVersion]bool{}
	}
	if s.HostLabels != "" {
		m.labels = map[string]string{}
		for pair := range strings.SplitSeq(s.HostLabels, ",") {
			key, value, ok := strings.Cut(pair, "=")
			if !ok {
				return nil, &SelectorError{Problem: "the host label " + strconv.Quote(pair) + " is not of the form key=value"}
			}
			m.labels[key] = value
		}
	}
	return m, nil
}

// Matches reports whether d will do, wherever it is.
func (m *Matcher) Matches(d *Device) bool {
	s := &m.selector
	return (s.Platform == "" || s.Platform == d.Platform) &&
		(s.Target == "" || s.Target == d.Target) &&
		(s.ID == "" || strings.EqualFold(s.ID, d.ID)) &&
		(!s.Physical || d.Kind == KindPhysical) &&
		(s.ImageTag == "" || s.ImageTag == d.ImageTag) &&
		(s.Name == "" || sameName(s.Name, d.Name) || sameName(s.Name, d.Model)) &&
		(m.versions == nil || m.matchesOS(d))
}

// MatchesLease reports whether the lease's device will do, under its own id or
// under the one it was offered by.
func (m *Matcher) MatchesLease(l *Lease) bool {
	created := l.Offer
	created.ID = l.DeviceID
	return m.Matches(&created) || m.Matches(&l.Offer)
}

func (m *Matcher) matchesOS(d *Device) bool {
	key := osVersion{d.OSVersion, d.APILevel}
	verdict, known := m.verdicts[key]
	if !known {
		text := d.OSVersion
		if d.Platform == PlatformAndroid {
			text = strconv.Itoa(d.APILevel)
		}
		version, err := semver.NewVersion(text)
		verdict = err == nil && m.versions.Check(version)
		m.verdicts[key] = verdict
	}
	return verdict
}

func sameName(a, b string) bool {
	return len(a) == len(b) && strings.EqualFold(strings.ReplaceAll(a, "_", " "), strings.ReplaceAll(b, "_", " "))
}

func hasLabels(have, want map[string]string) bool {
	for key, value := range want {
		if got, ok := have[key]; !ok || got != value {
			return false
		}
	}
	return true
}
