package standin

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"fmt"
	"html"
	"os"
	"strings"
)

func screenCommand(d Device, args words) error {
	switch action := args.after("-a"); {
	case args.begin("wm size"):
		fmt.Printf("Physical size: %dx%d\n", screenWidth, screenHeight)
	case args.begin("wm density"):
		fmt.Println("Physical density: 160")
	case args.begin("dumpsys input_method"):
		fmt.Println("mInputShown=false")
	case args.begin("input tap"):
		d.tap()
	case args.begin("input text"):
		d.Set(keyText, d.Text()+strings.ReplaceAll(args.last(), "%s", " "))
	case strings.HasSuffix(action, "ACTION_CLEAR_TEXT"):
		d.Delete(keyText)
	case strings.HasSuffix(action, "ACTION_INPUT_TEXT_B64"):
		text, err := base64.StdEncoding.DecodeString(args.last())
		d.Set(keyText, d.Text()+string(text))
		return err
	case args.begin("input", "am broadcast"):
	case args.begin("screencap"):
		d.stall()
		_, err := os.Stdout.Write(d.Screenshot())
		return err
	case args.begin("uiautomator dump"):
		fmt.Println(hierarchy(d))
	case args.begin("am instrument"):
		return instrument(d, args)
	default:
		return errUnhandled
	}
	return nil
}

// instrument answers as the daemon's on-device helper does when it is run once
// for each request.
func instrument(d Device, args words) error {
	const protocol = "agentDeviceProtocol=android-snapshot-helper-v1"
	report := func(kind string, fields ...string) {
		for _, field := range fields {
			fmt.Printf("INSTRUMENTATION_%s: %s\n", kind, field)
		}
	}
	var result []string
	switch args.after("mode") {
	case "":
		report("STATUS", protocol, "outputFormat=uiautomator-xml", "chunkIndex=0", "chunkCount=1",
			"payloadBase64="+base64.StdEncoding.EncodeToString([]byte(hierarchy(d))))
		report("STATUS_CODE", "1")
		result = []string{
			"outputFormat=uiautomator-xml", "rootPresent=true", "captureMode=interactive-windows",
			"windowCount=1", "nodeCount=6", "truncated=false",
		}
	case "viewport":
		result = []string{"x=0", "y=0", fmt.Sprint("width=", screenWidth), fmt.Sprint("height=", screenHeight)}
	default:
		gesture, err := base64.StdEncoding.DecodeString(args.after("payloadBase64"))
		if err != nil {
			return err
		}
		if bytes.Contains(gesture, []byte(`"tap"`)) {
			d.tap()
		}
		result = []string{"injected=true", "injectedEvents=2"}
	}
	report("RESULT", append(result, protocol, "helperApiVersion=2", "ok=true", "elapsedMs=1")...)
	report("CODE", "0")
	return nil
}

// hierarchy is the one screen that every app shows. It has the device's label,
// so a snapshot proves where a command was routed.
func hierarchy(d Device) string {
	app := cmp.Or(d.Foreground(), launcher)
	node := func(class, id, text string, top, bottom int) string {
		interactive := class == "Button" || class == "EditText"
		return fmt.Sprintf(`<node class="android.widget.%s" package="%s" resource-id="%[2]s:id/%s" text="%s" content-desc="" `+
			`clickable="%t" focusable="%[5]t" enabled="true" visible-to-user="true" bounds="[0,%d][%d,%d]"`,
			class, app, id, html.EscapeString(text), interactive, top, screenWidth, bottom)
	}
	return `<?xml version="1.0" encoding="UTF-8"?><hierarchy rotation="0">` +
		node("FrameLayout", "root", "", 0, screenHeight) + ">" +
		node("TextView", "where", d.Label(), 40, 100) + "/>" +
		node("TextView", "app", app, 100, 160) + "/>" +
		node("TextView", "taps", fmt.Sprint("Taps: ", d.Taps()), 160, 220) + "/>" +
		node("Button", "tap", "Tap me", 240, 300) + "/>" +
		node("EditText", "field", d.Text(), 320, 380) + "/>" +
		"</node></hierarchy>"
}
