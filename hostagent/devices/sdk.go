package devices

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/device-relay/device-relay/protocol"
)

// hostABIs are those that the emulator runs on this machine, the best first.
func hostABIs() []string {
	if runtime.GOARCH == "arm64" {
		return []string{"arm64-v8a"}
	}
	return []string{"x86_64", "x86"}
}

// sdkRoot is the Android SDK that has system images, or "".
func (t tools) sdkRoot() string {
	roots := t.sdkRoots()
	if program, err := filepath.EvalSymlinks(t.find("emulator")); err == nil && filepath.IsAbs(program) {
		roots = append(roots, filepath.Dir(filepath.Dir(program)))
	}
	for _, root := range roots {
		if _, err := os.Stat(filepath.Join(root, "system-images")); err == nil {
			return root
		}
	}
	return ""
}

func (t tools) emulatorSorts() ([]sort, error) {
	for _, need := range [][2]string{{"adb", "platform-tools"}, {"emulator", "emulator"}, {"avdmanager", "cmdline-tools;latest"}} {
		if t.find(need[0]) == "" {
			return nil, fmt.Errorf("%s was not found; set ANDROID_HOME to an Android SDK that has the package %q", need[0], need[1])
		}
	}
	var sorts []sort
	if root := t.sdkRoot(); root != "" {
		sorts = sortsOfImages(os.DirFS(root), hostABIs())
	}
	if len(sorts) == 0 {
		return nil, errors.New(`no system image for this processor is installed; run 'sdkmanager "system-images;android-35;google_apis;` + hostABIs()[0] + `"'`)
	}
	return sorts, nil
}

// sortsOfImages lists an SDK's system images, which lie in system-images/PLATFORM/TAG/ABI:
// phones before TVs, releases before previews, and then the newest first.
func sortsOfImages(sdk fs.FS, abis []string) []sort {
	type image struct {
		sort
		rank []int
	}
	var images []image
	files, _ := fs.Glob(sdk, "system-images/*/*/*/source.properties") // the pattern is well formed
	for _, file := range files {
		parts := strings.Split(path.Dir(file), "/")
		platform, tag, abi := parts[1], parts[2], slices.Index(abis, parts[3])
		text, _ := fs.ReadFile(sdk, file)
		properties := parseINI(string(text))
		level := numbersIn(properties["AndroidVersion.ApiLevel"])
		profile, model, target := hardwareFor(tag)
		if abi < 0 || len(level) == 0 || profile == "" {
			continue
		}
		images = append(images, image{
			rank: []int{oneIf(target != "mobile"), oneIf(properties["AndroidVersion.CodeName"] != ""), -level[0], tagRank(tag), abi, len(platform)},
			sort: sort{hardware: profile, system: strings.Join(parts, ";"), phone: target == "mobile", offer: protocol.Device{
				ID: slug(platform + " " + tag), Name: fmt.Sprintf("%s API %d", model, level[0]), Model: model,
				Platform: protocol.PlatformAndroid, Target: target, Kind: protocol.KindEmulator,
				APILevel: level[0], ImageTag: tag, OnDemand: true,
			}},
		})
	}
	slices.SortStableFunc(images, func(a, b image) int { return slices.Compare(a.rank, b.rank) })
	var sorts []sort
	for _, image := range images {
		if !slices.ContainsFunc(sorts, func(s sort) bool { return s.offer.ID == image.offer.ID }) {
			sorts = append(sorts, image.sort)
		}
	}
	return sorts
}

// hardwareFor returns avdmanager's device profile for an image's tag. It has none
// for watches, cars and headsets, which agent-device does not drive.
func hardwareFor(tag string) (profile, model, target string) {
	switch {
	case strings.HasSuffix(tag, "-tv"):
		return "tv_1080p", "Android TV", "tv"
	case tag == "default" || strings.HasPrefix(tag, "google_apis") || strings.HasSuffix(tag, "_atd"):
		return "pixel_6", "Pixel 6", "mobile"
	}
	return "", "", ""
}

// tagRank puts first the images that run most apps and ask for no sign-in.
func tagRank(tag string) int {
	order := []string{"google_apis", "google_apis_playstore", "default"}
	return cmp.Or(slices.Index(order, tag)+1, len(order)+1)
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

func parseINI(text string) map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(text) {
		if key, value, ok := strings.Cut(line, "="); ok {
			values[strings.TrimSpace(key)] = strings.TrimSpace(value)
		}
	}
	return values
}

// readINI is empty if the file cannot be read.
func readINI(file string) map[string]string {
	text, _ := os.ReadFile(file)
	return parseINI(string(text))
}

// ownersAVDHome is where the emulator looks for AVDs by default.
func (t tools) ownersAVDHome() string {
	return cmp.Or(t.under("ANDROID_AVD_HOME"), t.under("ANDROID_EMULATOR_HOME", "avd"),
		t.under("ANDROID_USER_HOME", "avd"), t.under("HOME", ".android/avd"))
}

// avdNames changes when the owner adds or deletes an AVD.
func (t tools) avdNames() string {
	files, _ := fs.Glob(os.DirFS(t.ownersAVDHome()), "*.ini") // the pattern is well formed
	return strings.Join(files, "\n")
}

func (t tools) avdFolder(name string) string {
	return readINI(filepath.Join(t.ownersAVDHome(), name+".ini"))["path"]
}

// avdImage reads the API level and the tag of the AVD in folder, as far as they are there.
func avdImage(folder string) (level int, tag string) {
	if !filepath.IsAbs(folder) {
		return 0, ""
	}
	config := readINI(filepath.Join(folder, "config.ini"))
	if parts := strings.Split(config["image.sysdir.1"], "/"); len(parts) > 1 {
		level = append(numbersIn(parts[1]), 0)[0]
	}
	return level, config["tag.id"]
}
