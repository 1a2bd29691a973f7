package standin

import (
	"bytes"
	"crypto/sha256"
	"image"
	"image/color"
	"image/png"
	"math/rand/v2"
	"strconv"
)

// Every device has the same screen.
const (
	screenWidth  = 360
	screenHeight = 640
)

// Screenshot returns the PNG that the device gives. It differs from every other
// device's, so a test can tell where a picture came from.
func (d Device) Screenshot() []byte {
	seed := sha256.Sum256([]byte(d.Label()))
	var picture image.Image = image.NewPaletted(
		image.Rect(0, 0, screenWidth, screenHeight), color.Palette{color.RGBA{seed[0], seed[1], seed[2], 255}})
	encoder := png.Encoder{CompressionLevel: png.BestSpeed}
	if size, _ := strconv.Atoi(d.Get(keyNoise, "0")); size > 0 {
		const width = 2048
		noise := image.NewGray(image.Rect(0, 0, width, size/width+1))
		_, _ = rand.NewChaCha8(seed).Read(noise.Pix) // never fails
		picture, encoder.CompressionLevel = noise, png.NoCompression
	}
	var file bytes.Buffer
	must(encoder.Encode(&file, picture))
	return file.Bytes()
}
