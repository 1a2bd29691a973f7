package protocol

import (
	"slices"
	"strings"
)

// Commands that the relay or the host agent treats in a way of its own.
const (
	CommandAllocate      = "lease_allocate"
	CommandHeartbeat     = "lease_heartbeat"
	CommandRelease       = "lease_release"
	CommandTakeover      = "human_control"
	CommandDevices       = "devices"
	CommandSessionList   = "session_list"
	CommandArtifacts     = "artifacts"
	CommandOpen          = "open"
	CommandClose         = "close"
	CommandBatch         = "batch"
	CommandTest          = "test"
	CommandLogs          = "logs"
	CommandInstallSource = "install_source"
	CommandReleasePaths  = "release_materialized_paths"
)

// Traits say how a command is handled.
type Traits uint8

// The traits.
const (
	// AtRelay commands are answered by the relay and never reach a daemon.
	AtRelay Traits = 1 << iota
	// Deviceless commands neither pin a lease to its device nor move it.
	Deviceless
	// Observes marks commands that go on while a person has taken over the device.
	Observes
	// Installs marks commands that take an upload.
	Installs
	// Starts marks commands that begin a job, and so expect nothing of the device.
	Starts
	// unpoliced commands have no name in a daemon's policy file.
	unpoliced
)

// Command is one command that tenants may send.
type Command struct {
	Name   string
	Traits Traits
	// ArtifactField is the one key of meta.clientArtifactPaths that it may carry.
	ArtifactField string
}

// Is reports whether c has any of the traits.
func (c Command) Is(traits Traits) bool { return c.Traits&traits != 0 }

// commands lists everything that a tenant may send. What acts on the host rather
// than on one device is left out: doctor, audio, shutdown, hover, viewport,
// session_save_script and daemon_quiesce.
var commands = indexCommands([]Command{
	{Name: "action-button alert app-switcher back batch boot click clipboard close fill find focus fold gesture " +
		"hardware-button home keyboard longpress orientation prepare press push react-native replay runtime scroll " +
		"settings swipe telephony trigger-app-event tv-remote type uninstall"},
	{Name: "apps appstate capabilities diff get is logs network snapshot wait", Traits: Observes},
	{Name: "screenshot", Traits: Observes, ArtifactField: "path"},
	{Name: "record trace perf", Traits: Observes, ArtifactField: "outPath"},
	{Name: "test", ArtifactField: "artifactsDir"},
	{Name: "open", Traits: Starts},
	{Name: "install reinstall install_source", Traits: Starts | Installs},
	{Name: "devices artifacts events", Traits: Deviceless | Observes},
	{Name: "session_list release_materialized_paths", Traits: Deviceless | Observes | unpoliced},
	{Name: "lease_allocate lease_heartbeat lease_release human_control", Traits: AtRelay | unpoliced},
})

// indexCommands gives each of the names in a row an entry of its own.
func indexCommands(rows []Command) map[string]Command {
	index := map[string]Command{}
	for _, row := range rows {
		for name := range strings.FieldsSeq(row.Name) {
			index[name] = Command{Name: name, Traits: row.Traits, ArtifactField: row.ArtifactField}
		}
	}
	return index
}

// LookupCommand finds an allowed command by its exact name.
func LookupCommand(name string) (Command, bool) {
	command, ok := commands[name]
	return command, ok
}

// PolicyCommands is "commands.allow" of a daemon's policy file, which holds the
// lines of a script to the list that the relay holds requests to.
func PolicyCommands() []string {
	var names []string
	for name, command := range commands {
		switch {
		case name == CommandInstallSource:
			names = append(names, "install-from-source")
		case !command.Is(unpoliced):
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
