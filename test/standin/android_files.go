package standin

import (
	"fmt"
	"io"
	"net/url"
	"os"
	"strings"
)

const keyFiles = "files/"

func fileKey(path string) string { return keyFiles + url.PathEscape(path) }

// AppFile returns a file of an Android app's own, such as
// "shared_prefs/ReactNativeDevPrefs.xml", or "".
func (d Device) AppFile(app, path string) string { return d.Get(fileKey(appPath(app, path)), "") }

func appPath(app, path string) string { return "/data/data/" + app + "/" + path }

// fileCommand keeps the device's files flat, by their paths.
func fileCommand(d Device, args words) error {
	key := fileKey(args.last())
	if args.begin("run-as") {
		if !d.hasApp(args.at(1)) {
			return fmt.Errorf("run-as: unknown package: %s", args.at(1))
		}
		key, args = fileKey(appPath(args.at(1), args.last())), args.from(2)
	}
	switch {
	case args.begin("test") && !d.Has(key):
		return errSilent
	case args.begin("cat", "stat", "mv") && !d.Has(key) && !d.Has(fileKey(args.positional().at(1))):
		return fmt.Errorf("%s: %s: No such file or directory", args.at(0), args.last())
	case args.begin("cat"):
		fmt.Print(d.Get(key, ""))
	case args.begin("stat"):
		fmt.Println(len(d.Get(key, "")))
	case args.begin("mv"):
		return os.Rename(d.path(fileKey(args.positional().at(1))), d.path(key))
	case args.begin("rm"):
		d.Delete(key)
	case args.begin("printf %s") && args.at(3) == ">":
		d.Set(key, args.at(2))
	case args.begin("tee"):
		content, err := io.ReadAll(os.Stdin)
		d.Set(key, string(content))
		return err
	case args.begin("id"):
		fmt.Println("uid=10123(u0_a123)")
	case args.begin("test", "mkdir"):
	default:
		return errUnhandled
	}
	return nil
}

func pull(d Device, from, to string) error {
	if !d.Has(fileKey(from)) {
		return fmt.Errorf("adb: error: remote object '%s' does not exist", from)
	}
	return os.WriteFile(to, []byte(d.Get(fileKey(from), "")), 0o644)
}

// removeAppFiles is the part of an uninstall that takes the app's data.
func removeAppFiles(d Device, app string) {
	for _, name := range namesIn(d.path(keyFiles)) {
		if strings.HasPrefix(keyFiles+name, fileKey(appPath(app, ""))) {
			d.Delete(keyFiles + name)
		}
	}
}
