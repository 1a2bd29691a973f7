package cli

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/device-relay/device-relay/leasing"
)

// secretFlag declares --NAME and --NAME-file, so that a secret need not show in
// ps. The result reads whichever was given, and is empty if neither was.
func secretFlag(flags *flag.FlagSet, name, usage string) func() (string, error) {
	value := flags.String(name, "", usage)
	path := flags.String(name+"-file", "", "a `file` that holds the value of --"+name)
	return func() (string, error) {
		if *path == "" {
			return strings.TrimSpace(*value), nil
		}
		if *value != "" {
			return "", usageErrorf("both --%s and --%[1]s-file are set, as a flag, a DEVICE_RELAY_ variable or in --config; keep one", name)
		}
		file, err := os.Open(*path)
		if err != nil {
			return "", fmt.Errorf("read --%s-file: %w", name, err)
		}
		defer file.Close()
		text, err := io.ReadAll(asText(file))
		if err != nil {
			return "", fmt.Errorf("read --%s-file: %w", name, err)
		}
		if secret := strings.TrimSpace(string(text)); secret != "" {
			return secret, nil
		}
		return "", fmt.Errorf("--%s-file %s is empty", name, *path)
	}
}

// labelsFlag collects KEY=VALUE pairs, repeated or joined by commas.
type labelsFlag map[string]string

func (l labelsFlag) String() string { return leasing.JoinLabels(l) }

func (l labelsFlag) Set(text string) error {
	for pair := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		key, value, ok := strings.Cut(pair, "=")
		if key = strings.TrimSpace(key); !ok || key == "" {
			return errors.New("want KEY=VALUE")
		}
		l[key] = strings.TrimSpace(value)
	}
	return nil
}

// loggerFlags declares the logging flags of a long-running command.
func (a *app) loggerFlags(flags *flag.FlagSet) func() *slog.Logger {
	var level slog.Level
	flags.TextVar(&level, "log-level", slog.LevelInfo, "the least `level` to log: debug, info, warn or error")
	asJSON := flags.Bool("log-json", false, "log JSON lines instead of key=value text")
	return func() *slog.Logger {
		options := &slog.HandlerOptions{Level: level}
		if *asJSON {
			return slog.New(slog.NewJSONHandler(a.stderr, options))
		}
		return slog.New(slog.NewTextHandler(a.stderr, options))
	}
}

// defaultDir is where one of our programs keeps its state unless told otherwise.
func defaultDir(program string) string {
	home, _ := os.UserHomeDir() // without a home, the working directory serves
	return filepath.Join(home, ".device-relay", program)
}

// storeFlags say where the pool's state is.
type storeFlags struct {
	dataDir     *string
	databaseURL func() (string, error)
}

func newStoreFlags(flags *flag.FlagSet) storeFlags {
	return storeFlags{
		dataDir:     flags.String("data-dir", defaultDir("relay"), "the relay's data `directory`"),
		databaseURL: secretFlag(flags, "database-url", "the `URL` of a PostgreSQL database, to use instead of SQLite"),
	}
}
