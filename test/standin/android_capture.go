package standin

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"strings"
	"time"
)

// recorderPID is the id of whichever capture is running on a device.
const recorderPID = "5151"

// Capture returns what the device gives for a heap dump, a CPU profile or a trace.
func (d Device) Capture() []byte { return []byte("captured on " + d.Label()) }

// Recording returns the MP4 that the device gives for a screen recording. It has
// the boxes that agent-device looks for, and no frames.
func (d Device) Recording() []byte {
	box := func(kind string, content []byte) []byte {
		return append(append(binary.BigEndian.AppendUint32(nil, uint32(8+len(content))), kind...), content...)
	}
	return append(append(box("ftyp", []byte("isom\x00\x00\x00\x00")), box("mdat", d.Capture())...), box("moov", nil)...)
}

// LogLine is the line that the app in front writes to its log.
func (d Device) LogLine() string { return "GET https://example.com/" + d.Label() + " status=200" }

// logcat prints the app's line, and then follows the log until it is stopped.
func logcat(d Device, args words) {
	fmt.Printf("01-01 00:00:00.000 I/ReactNativeJS( %s): %s\n", appPID, d.LogLine())
	for !args.has("-d") && !args.has("-c") && !args.has("-t") && exists(d.Dir) {
		time.Sleep(10 * pollInterval)
	}
}

// profilerScript answers the scripts that start, stop and measure a profiler,
// which use more of the shell than the stand-in has.
func profilerScript(d Device, script string) error {
	find := func(pattern string) string {
		return words(regexp.MustCompile(pattern).FindStringSubmatch(strings.ReplaceAll(script, "'", ""))).at(1)
	}
	switch {
	case strings.HasPrefix(script, "err="):
		d.Set(fileKey(find(`simpleperf record .* -o (\S+)`)), string(d.Capture()))
		fmt.Println(recorderPID)
	case strings.HasPrefix(script, "if [ -f "):
		return fileCommand(d, words{"stat", find(`-f (\S+)`)})
	case strings.HasPrefix(script, "pid="):
	default:
		return errUnhandled
	}
	return nil
}

func captureCommand(d Device, args words) error {
	const process = "/proc/" + recorderPID
	switch {
	case args.begin("screenrecord"):
		path := args.at(3) // after --bit-rate N
		d.Set(fileKey(path), string(d.Recording()))
		d.Set(fileKey(process+"/cmdline"), "screenrecord\x00"+path+"\x00")
		d.Set(fileKey(process+"/stat"), recorderPID+" (screenrecord) S"+strings.Repeat(" 1", 20))
		d.Set(fileKey(process), "")
		fmt.Println(recorderPID)
	case args.begin("kill"):
		d.Delete(fileKey(process))
	case args.begin("ps"):
		if d.Has(fileKey(process)) {
			fmt.Println(recorderPID)
		}
	case args.begin("command -v"):
		fmt.Println("/system/bin/" + args.last())
	case args.begin("perfetto"):
		d.Set(fileKey(args.after("-o")), string(d.Capture()))
		fmt.Println(recorderPID)
	case args.begin("am dumpheap"):
		d.Set(fileKey(args.last()), string(d.Capture()))
	case args.begin("simpleperf report"):
		fmt.Println("100.00%  main  libdemo.so  spin")
	case args.begin("dumpsys gfxinfo"):
		fmt.Println("Total frames rendered: 100\nJanky frames: 5 (5.00%)")
	case args.begin("dumpsys meminfo"):
		fmt.Println("TOTAL PSS:    65536            TOTAL RSS:   131072")
	case args.begin("logcat"):
		logcat(d, args)
	default:
		return errUnhandled
	}
	return nil
}
